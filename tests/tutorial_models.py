"""Models as different tutorials write them. None knows of scarabs; the tests register them."""

import math

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel


class PositionalEncoding(nn.Module):
    def __init__(self, width, max_len=100):
        super().__init__()
        angles = torch.arange(max_len)[:, None] * torch.exp(torch.arange(0, width, 2) * -math.log(100) / width)
        self.register_buffer("table", torch.cat([angles.sin(), angles.cos()], 1), persistent=False)

    def forward(self, states):
        return states + self.table[: states.size(1)]


def causal(tokens):
    return torch.ones(tokens.size(1), tokens.size(1), dtype=torch.bool, device=tokens.device).triu(1)


class TranslatorConfig(PretrainedConfig):
    model_type = "my-translator"

    def __init__(self, src_vocab_size=10, tgt_vocab_size=10, d_model=32, pad_idx=1, sos_idx=2, flaw="", **kwargs):
        super().__init__(is_encoder_decoder=True, **kwargs)
        self.src_vocab_size, self.tgt_vocab_size, self.d_model = src_vocab_size, tgt_vocab_size, d_model
        self.pad_idx, self.sos_idx, self.flaw = pad_idx, sos_idx, flaw


class Translator(PreTrainedModel):
    """No `post_init`, its own names in its config, a tie that is not declared, and masks from the padding's id."""

    config_class = TranslatorConfig

    def __init__(self, config):
        super().__init__(config)
        width, flaw = config.d_model, config.flaw
        self.source = nn.Embedding(20 if flaw == "small table" else config.src_vocab_size, width)
        self.target = nn.Embedding(config.tgt_vocab_size, width)
        nn.init.normal_(self.target.weight, std=0.3)
        self.positions = PositionalEncoding(width)
        self.transformer = nn.Transformer(width, 4, 1, 1, 64, dropout=0.0, batch_first=flaw != "length first")
        self.generator = nn.Linear(width, config.tgt_vocab_size)
        self.generator.weight = self.target.weight

    def forward(self, input_ids, attention_mask, decoder_input_ids, labels=None):
        flaw = self.config.flaw
        padding = {"inverted": attention_mask.bool(), "whole numbers": attention_mask}.get(flaw, attention_mask == 0)
        states = self.transformer(
            self.positions(self.source(input_ids)),
            self.positions(self.target(decoder_input_ids)),
            tgt_mask=None if flaw == "no causal mask" else causal(decoder_input_ids),
            src_key_padding_mask=padding,
            tgt_key_padding_mask=decoder_input_ids == self.config.pad_idx,
            memory_key_padding_mask=None if flaw == "no memory mask" else padding,
        )
        logits = self.generator(states)
        logits = {"softmax": logits.softmax(-1), "transposed": logits.transpose(0, 1)}.get(flaw, logits)
        loss = None if labels is None else cross_entropy(logits.flatten(0, 1), labels.flatten())
        return {"loss": loss} if flaw == "only a loss" else {"loss": loss, "logits": logits}


class ShifterConfig(PretrainedConfig):
    model_type = "shifter"

    def __init__(self, vocab_size=10, hidden_size=32, max_length=24, pad_token_id=0, bos_token_id=1, **kwargs):
        self.vocab_size, self.hidden_size, self.max_length = vocab_size, hidden_size, max_length
        super().__init__(pad_token_id=pad_token_id, bos_token_id=bos_token_id, **kwargs)


class Shifter(PreTrainedModel):
    """It takes only labels and shifts them, learns few positions, has one embedding twice, and returns a tuple."""

    config_class = ShifterConfig

    def __init__(self, config):
        super().__init__(config)
        width = config.hidden_size
        self.source = self.target = nn.Embedding(config.vocab_size, width)
        self.positions = nn.Embedding(config.max_length, width)
        keys = {"dropout": 0.0, "batch_first": True}
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(width, 4, 64, **keys), 1)
        self.decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(width, 4, 64, **keys), 1)
        self.lm_head = nn.Linear(width, config.vocab_size)
        self.init_weights()

    def init_weights(self):
        self.lm_head.weight.data.zero_()

    def logits(self, source, mask, target):
        source, target = (self.source(ids) + self.positions(torch.arange(ids.size(1))) for ids in (source, target))
        memory = self.encoder(source, src_key_padding_mask=mask == 0)
        return self.lm_head(self.decoder(target, memory, causal(target), memory_key_padding_mask=mask == 0))

    def forward(self, input_ids, attention_mask, labels):
        shifted = nn.functional.pad(labels[:, :-1], (1, 0), value=self.config.bos_token_id)
        logits = self.logits(input_ids, attention_mask, shifted)
        return cross_entropy(logits.flatten(0, 1), labels.flatten()), logits


class CutterConfig(ShifterConfig):
    model_type = "cutter"
    __init__ = ShifterConfig.__init__


class CutterForTranslation(Shifter, GenerationMixin):
    """It cuts its target into inputs and labels, returns a tensor, and inherits a `generate` that cannot work."""

    config_class = CutterConfig

    def forward(self, src, tgt):
        return self.logits(src, src != self.config.pad_token_id, tgt[:, :-1])


class EagerConfig(ShifterConfig):
    model_type = "eager"
    __init__ = ShifterConfig.__init__


class Eager(Shifter):
    """It cannot do without labels or the decoder's mask, and calls `post_init`."""

    config_class = EagerConfig

    def init_weights(self):
        pass

    def __init__(self, config):
        super().__init__(config)
        self.post_init()

    def forward(self, input_ids, attention_mask=None, decoder_input_ids=None, decoder_attention_mask=None, labels=None):
        logits = self.logits(input_ids, attention_mask, decoder_input_ids * decoder_attention_mask)
        return {"loss": cross_entropy(logits.view(-1, logits.size(-1)), labels.view(-1)), "logits": logits}


class ReaderConfig(PretrainedConfig):
    model_type = "reader"

    def __init__(self, n_vocab=10, hidden_size=16, max_len=40, num_classes=7, gives="label", **kwargs):
        super().__init__(**kwargs)
        self.n_vocab, self.hidden_size, self.max_len = n_vocab, hidden_size, max_len
        self.num_classes, self.gives = num_classes, gives


class Reader(PreTrainedModel):
    """For a label it averages over the padding too."""

    config_class = ReaderConfig

    def __init__(self, config):
        super().__init__(config)
        self.tokens = nn.Embedding(config.n_vocab, config.hidden_size)
        self.positions = PositionalEncoding(config.hidden_size, config.max_len)
        layer = nn.TransformerEncoderLayer(config.hidden_size, 2, 32, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1)
        self.head = nn.Linear(config.hidden_size, 2 if config.gives == "span" else config.num_classes)

    def forward(self, input_ids, attention_mask, labels=None):
        states = self.encoder(self.positions(self.tokens(input_ids)), src_key_padding_mask=attention_mask == 0)
        if self.config.gives == "states":
            return states
        if self.config.gives == "span":
            return dict(zip(("start_logits", "end_logits"), self.head(states).unbind(-1), strict=True))
        return {"loss": None, "logits": self.head(states.mean(1) if self.config.gives == "label" else states)}


class LeNetConfig(PretrainedConfig):
    model_type = "lenet"

    def __init__(self, in_channels=3, num_classes=10, **kwargs):
        super().__init__(**kwargs)
        self.in_channels, self.num_classes = in_channels, num_classes


class LeNet(PreTrainedModel):
    config_class = LeNetConfig

    def __init__(self, config):
        super().__init__(config)
        self.features = nn.Sequential(nn.Conv2d(config.in_channels, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(2))
        self.classifier = nn.Linear(16, config.num_classes)

    def forward(self, x):
        return self.classifier(self.features(x).flatten(1))
