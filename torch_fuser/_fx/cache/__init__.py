"""Compiled graphs on disk, so that a second process skips AOTAutograd and our passes."""
