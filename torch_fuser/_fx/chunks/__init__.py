"""A huge linear layer and its loss, a chunk of rows at a time."""
