"""The heads of Blockwise Decoding as a fairseq model."""

from argparse import ArgumentParser, Namespace
from typing import Any

from fairseq.models import register_model, register_model_architecture

from fairseq_plugins.attached_model import FrozenVerifierDrafter
from fairseq_plugins.model import fill_defaults, keep_the_most_tokens_per_pass
from specdec.drafters.blockwise import BlockwiseConfig, BlockwiseHeads, BlockwiseRecord
from specdec.errors import failing_as
from specdec.loaders.fairseq.stored import BLOCKWISE_SETTING

ARCHITECTURE = "blockwise"
_DEFAULT_BLOCK_SIZE = 8


@register_model("blockwise_heads")
class FairseqBlockwise(FrozenVerifierDrafter):
    @staticmethod
    def add_args(parser: ArgumentParser) -> None:
        about = "feed-forward width (default: the verifier's)"
        parser.add_argument("--decoder-ffn-embed-dim", type=int, metavar="N", help=about)

    @classmethod
    def build_model(cls, args: Namespace, task: Any) -> "FairseqBlockwise":
        teacher = cls.checked_teacher(args, task)
        if stored := vars(args).get(BLOCKWISE_SETTING):  # its weights are about to be loaded
            config = BlockwiseRecord.from_json(stored, "the checkpoint").config
        else:
            verifier, inner = teacher.checkpoint.config, vars(args).get("decoder_ffn_embed_dim")
            inner = verifier.decoder.feed_forward_width if inner is None else inner
            with failing_as("these flags describe no drafter", ValueError):
                config = BlockwiseConfig(verifier.width, inner, args.block_size)
            # fairseq saves `args` with the weights.
            setattr(args, BLOCKWISE_SETTING, BlockwiseRecord(config, teacher.identity).to_json())
        return cls(BlockwiseHeads(config), teacher)


@register_model_architecture("blockwise_heads", ARCHITECTURE)
def _defaults(args: Namespace) -> None:
    fill_defaults(args, {"block_size": _DEFAULT_BLOCK_SIZE})
    keep_the_most_tokens_per_pass(args)
