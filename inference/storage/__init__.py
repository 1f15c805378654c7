"""Results as named arrays, in files and in pickles."""
