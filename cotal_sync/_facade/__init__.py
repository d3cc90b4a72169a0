"""The blocking side of an endpoint. This code runs on the application's threads."""
