"""Describes and calls services, and follows the manager's spawns."""
