"""What needs torch but no compiled extension, which importing ``lowcast.torch`` would build."""
