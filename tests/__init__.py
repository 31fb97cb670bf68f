"""The tests, in directories that mirror `sketchax`."""
