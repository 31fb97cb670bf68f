"""One run: assembling it from gin, the loop, resuming, and what it writes."""
