"""`specdec tune`: which drafter, block size and acceptance rule pay on this text and machine."""
