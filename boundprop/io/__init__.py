"""Readers and writers: models, specifications, images and results."""
