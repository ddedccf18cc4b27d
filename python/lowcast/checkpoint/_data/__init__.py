"""Reads the user's text and chats, for whatever runs a model on them. Nothing here needs torch."""
