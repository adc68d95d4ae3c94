"""Jinja2 templates, a folder a target."""
