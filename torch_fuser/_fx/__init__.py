"""The passes over FX graphs. pipeline.py lists them in order."""
