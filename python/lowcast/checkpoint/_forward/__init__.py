"""Runs a Hugging Face model on text. Importing a module of this needs torch and transformers."""
