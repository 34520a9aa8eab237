"""Calls an unmodified Flower app, and tells Umbel what the app does.

The binary carries these files, and the app's own interpreter runs them. So they work on Python 3.9,
import nothing but the standard library, flwr and what flwr depends on, and import each other
relatively.
"""
