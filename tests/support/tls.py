"""A private certificate authority and one server certificate."""

import datetime
import ipaddress
import ssl

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from cotal_sync._nats.transport import is_address

_PEM = serialization.Encoding.PEM


class Certificates:
    """A broker's certificate: ``config`` is its ``tls`` block, and ``context`` trusts it."""

    def __init__(self, folder, host="127.0.0.1"):
        ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
        signs_certificates = x509.KeyUsage(*[False] * 5, True, *[False] * 3)
        ca = _certify("ca", ca_key, ca_key, x509.BasicConstraints(True, None), signs_certificates)
        name = (
            x509.IPAddress(ipaddress.ip_address(host)) if is_address(host) else x509.DNSName(host)
        )
        address = x509.SubjectAlternativeName([name])
        (folder / "cert.pem").write_bytes(_certify("broker", key, ca_key, address))
        (folder / "key.pem").write_bytes(_private_pem(key))
        self.config = {"cert_file": str(folder / "cert.pem"), "key_file": str(folder / "key.pem")}
        self.config["timeout"] = 30
        self.authority = folder / "ca.pem"
        self.authority.write_bytes(ca)
        self.context = ssl.create_default_context(cadata=ca.decode())
        self._ca_key = ca_key

    def client_context(self, name):
        """A context that also presents a certificate for ``CN=<name>``."""
        key = ec.generate_private_key(ec.SECP256R1())
        path = self.authority.with_name(f"{name}.pem")
        path.write_bytes(_certify(name, key, self._ca_key) + _private_pem(key))
        context = ssl.create_default_context(cafile=self.authority)
        context.load_cert_chain(path)
        return context


def _private_pem(key):
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def _certify(name, key, ca_key, *extensions):
    subject, issuer = (x509.Name.from_rfc4514_string(f"CN={cn}") for cn in (name, "ca"))
    now = datetime.datetime.now(datetime.timezone.utc)
    day = datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(
        issuer, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
    )
    # Python 3.13 verifies strictly, which needs both identifiers.
    for identifier in (
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()),
    ):
        builder = builder.add_extension(identifier, critical=False)
    for extension in extensions:
        builder = builder.add_extension(extension, critical=name == "ca")
    return builder.sign(ca_key, hashes.SHA256()).public_bytes(_PEM)
