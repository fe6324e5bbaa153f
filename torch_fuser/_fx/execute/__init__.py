"""Turns a finished graph into programs, and into the steps that run them."""
