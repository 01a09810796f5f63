"""A language model that also takes images or sound. It is loaded and saved whole, and only its text part is tuned."""

from typing import Any


def multimodal_class(config: Any) -> Any | None:
    """The auto class that loads all of such a checkpoint. For many, `AutoModelForCausalLM` loads only the text part."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForMultimodalLM

    kind, whole = type(config), AutoModelForMultimodalLM._model_mapping
    if not is_multimodal(config) or kind not in whole or config.is_encoder_decoder:
        return None
    if kind in MODEL_FOR_CAUSAL_LM_MAPPING and config.architectures == [MODEL_FOR_CAUSAL_LM_MAPPING[kind].__name__]:
        return None  # that class wrote the checkpoint, so it reads all of it
    return AutoModelForMultimodalLM


def is_multimodal(config: Any) -> bool:
    return "text_config" in config.sub_configs


def text_layers(model: Any) -> dict[str, Any]:
    """The modules that text alone passes through, by name."""
    if not is_multimodal(model.config):
        return dict(model.named_modules())
    inside = {*model.get_decoder().modules(), *model.get_output_embeddings().modules()}
    for layer in model.modules():
        if "CrossAttention" in type(layer).__name__:  # Llama 3.2 has its layers for images among those for text
            inside.difference_update(layer.modules())
    return {name: layer for name, layer in model.named_modules() if layer in inside}


def freeze_all_but_text(model: Any) -> None:
    """The rest gets no gradient, but would get an optimizer's state and could decay."""
    trained = {parameter for layer in text_layers(model).values() for parameter in layer.parameters(recurse=False)}
    for parameter in model.parameters():
        if parameter not in trained:
            parameter.requires_grad_(False)
