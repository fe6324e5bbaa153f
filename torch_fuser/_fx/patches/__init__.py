"""What changes in PyTorch while we trace. Importing it does not load Dynamo."""
