"""SigLIP's text tower, which puts a caption where its image tower would put a picture of the same."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from regraft.networks.encoders.from_transformers import siglip_for_timm
from regraft.networks.encoders.published import SIGLIP, published_file, published_tensors

_WIDTH, _DEPTH, _HEADS = 768, 12, 12
_TOKENS = 64  # it was trained on captions that are padded to this length, and reads the last place
_PADDING = 1
_CAPTIONS_AT_ONCE = 8


class _TextTower(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        norm: Any = partial(nn.LayerNorm, eps=1e-6)
        gelu: Any = partial(nn.GELU, approximate="tanh")
        self.embeddings = nn.ModuleDict({"token_embedding": nn.Embedding(vocabulary, _WIDTH)})
        self.pos_embed = nn.Parameter(torch.empty(1, _TOKENS, _WIDTH))
        blocks = (Block(_WIDTH, _HEADS, qkv_bias=True, act_layer=gelu, norm_layer=norm) for _ in range(_DEPTH))
        self.blocks = nn.Sequential(*blocks)
        self.norm = norm(_WIDTH)
        self.head = nn.Linear(_WIDTH, _WIDTH)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.embeddings["token_embedding"](tokens) + self.pos_embed))[:, -1])


@torch.no_grad()
def caption_embeddings(captions: Sequence[str]) -> Tensor:
    """Return a vector of length 1 for each caption."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(published_file(SIGLIP, "tokenizer.json"))
    tokenizer.enable_truncation(_TOKENS)
    tokenizer.enable_padding(length=_TOKENS, pad_id=_PADDING)
    tokens = torch.tensor([tokenizer.encode(caption).ids for caption in captions])
    with torch.device("meta"):
        tower = _TextTower(tokenizer.get_vocab_size())
    tower.load_state_dict(siglip_for_timm(published_tensors(SIGLIP), "text_model"), assign=True)
    return F.normalize(torch.cat([tower.eval()(part) for part in tokens.split(_CAPTIONS_AT_ONCE)]), dim=1)
