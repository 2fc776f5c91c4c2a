"""Unmodified transformers models, each as one graph, with eager's outputs and gradients."""

import pytest
import torch
import transformers

IDS = torch.arange(3, 19).view(2, 8)
TEXT = {"input_ids": IDS, "attention_mask": (IDS < 17).long(), "labels": IDS}
IMAGES = {"pixel_values": torch.linspace(-1, 1, 6144).view(2, 3, 32, 32), "labels": torch.tensor([0, 1])}
SPEECH = {"input_features": torch.linspace(-1, 1, 320).view(2, 8, 20), "labels": IDS}
SMALL = dict(vocab_size=20, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
STAGES = dict(hidden_sizes=[8, 16], depths=[1, 1], problem_type="single_label_classification")
WHISPER = dict(vocab_size=20, d_model=16, num_mel_bins=8, max_source_positions=10)
WHISPER |= dict(pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1)
for side in ("encoder", "decoder"):
    WHISPER |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 16}

MODELS = {
    "BertForMaskedLM": (SMALL, TEXT),
    "DistilBertForMaskedLM": (dict(vocab_size=20, dim=16, n_layers=1, n_heads=2, hidden_dim=16), TEXT),
    "GPT2LMHeadModel": (dict(vocab_size=20, n_embd=16, n_layer=1, n_head=2), TEXT),
    "LlamaForCausalLM": (dict(SMALL, num_key_value_heads=1), TEXT),
    "T5ForConditionalGeneration": (
        dict(vocab_size=20, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0),
        TEXT,
    ),
    "ViTForImageClassification": (
        dict(SMALL, image_size=32, patch_size=8, problem_type=STAGES["problem_type"]),
        IMAGES,
    ),
    "ResNetForImageClassification": (dict(STAGES, embedding_size=8), IMAGES),
    "ConvNextForImageClassification": (dict(STAGES, num_stages=2), IMAGES),
    "WhisperForConditionalGeneration": (WHISPER, SPEECH),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_one_graph(capture, name):
    cls, (settings, inputs) = getattr(transformers, name), MODELS[name]
    model = cls(cls.config_class(**settings)).train()
    compiled, results = capture(model, fullgraph=True), []
    for each in (compiled, model, compiled):
        torch.manual_seed(1)
        output = each(**inputs)
        gradients = torch.autograd.grad(output.loss, list(model.parameters())[-4:], allow_unused=True)
        results.append((output.logits, gradients))
    torch.testing.assert_close([results[0], results[2]], [results[1]] * 2)
    assert type(output) is type(model(**inputs)) and len(capture.graphs) == 1
