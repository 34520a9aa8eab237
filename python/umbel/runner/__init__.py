"""Runs in front of an unmodified Flower app, and tells Umbel what the app does.

The binary carries these files, and the app's own interpreter runs them. So they import nothing
but the standard library, flwr and what flwr depends on, and they import each other relatively.
"""
