"""The attached drafter: an EAGLE-style network that drafts from the verifier's own states."""
