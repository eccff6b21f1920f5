"""`specdec tune`: find the fastest drafter, block size and acceptance rule for a given text."""
