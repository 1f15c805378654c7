"""Tests of files and pickles."""
