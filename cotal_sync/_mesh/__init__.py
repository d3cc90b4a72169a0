"""One small class for each duty of an endpoint. All of it runs on the loop thread."""
