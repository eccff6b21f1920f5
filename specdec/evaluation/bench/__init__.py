"""`specdec bench`: time specdec beside its plain decoding and its peers."""

PEERS = ("transformers", "ctranslate2")
# transformers with a drafter as its assistant model. It runs only when it is asked for.
ASSISTED = "assisted"
