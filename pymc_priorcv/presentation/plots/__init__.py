"""Plots. They take their colours from the active style, draw on given axes, and never call show."""
