"""A SentencePiece model as a transformers tokenizer with the same ids, which transformers' converters do not give."""

from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from scarabs.core.settings.tokenizer import BEGIN, END, SPACE, UNKNOWN
from scarabs.pretrained.tokenizer.chat import CHAT_TEMPLATE


def fast_tokenizer(model: Any) -> PreTrainedTokenizerFast:
    ids = {piece.piece: number for number, piece in enumerate(model.pieces)}
    learned = {piece.piece: None for piece in model.pieces if piece.type == piece.NORMAL}
    special = [piece.piece for piece in model.pieces if piece.type == piece.USER_DEFINED]
    # SentencePiece joins any two neighbours that spell a piece, the earliest piece first.
    splits = ((piece[:cut], piece[cut:]) for piece in learned for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in splits if left in learned and right in learned]
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=UNKNOWN, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", SPACE)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            # One space goes before the text, and none after a special token within it. Metaspace leaves it out
            # where the text starts with its mark, so it first gets a mark that the normalizer has removed.
            pre_tokenizers.Metaspace(" ", prepend_scheme="first", split=False),
            pre_tokenizers.Metaspace(SPACE, prepend_scheme="never", split=False),
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{BEGIN} $A", pair=f"{BEGIN} $A {BEGIN}:1 $B:1", special_tokens=[(BEGIN, ids[BEGIN])]
    )
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in (UNKNOWN, BEGIN, END, *special)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        unk_token=UNKNOWN,
        bos_token=BEGIN,
        eos_token=END,
        pad_token=UNKNOWN,  # no text needs it, and a pad that is also the end token gets the end masked
        extra_special_tokens=special,
        chat_template=CHAT_TEMPLATE,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )
