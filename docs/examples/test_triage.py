"""A small service and its tests. Run them with ``pytest docs/examples/test_triage.py``."""

import pytest

import cotal_sync


def start_triage(**options):
    """The code under test: it has a reviewer judge each report, and announces the urgent ones."""
    triage = cotal_sync.CotalEndpoint.from_env(name="triage", **options)

    @triage.on_dm
    def judge(report):
        verdict = triage.ask_role("reviewer", report.text).text
        if verdict == "urgent":
            triage.multicast("alerts", report.text)
        report.reply(f"filed as {verdict}")

    return triage.start()


def test_only_an_urgent_report_is_announced(cotal_mesh):
    reviewer = cotal_mesh.peer("rita", ["minor", "urgent"], role="reviewer")
    pager = cotal_mesh.peer("pager", channels=["alerts"])
    start_triage()  # The fixture has set COTAL_LINK, and will stop the endpoint.

    user = cotal_mesh.connect("user")
    assert user.ask("triage", "a typo").text == "filed as minor"
    assert user.ask("triage", "the site is down").text == "filed as urgent"

    assert reviewer.texts == ["a typo", "the site is down"]
    assert [post.text for post in pager.wait()] == ["the site is down"]


@pytest.mark.cotal_mesh(auth=True)
def test_the_right_to_post_alerts_is_all_that_it_needs(cotal_mesh):
    cotal_mesh.peer("rita", "urgent", role="reviewer")
    start_triage(creds=cotal_mesh.mint(post=["alerts"]))

    assert cotal_mesh.connect("user").ask("triage", "fire").text == "filed as urgent"
    assert cotal_mesh.permission_violations() == []
