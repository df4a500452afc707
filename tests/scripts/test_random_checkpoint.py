import torch
import transformers
from PIL import Image
from random_checkpoint import DECODER, TOWER, write_checkpoint

SMALL = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 1, "num_key_value_heads": 1}


def test_transformers_loads_it_and_every_id_has_a_text(tmp_path):
    write_checkpoint(tmp_path, DECODER | SMALL | HEADS, TOWER | {"depth": 1, "embed_dim": 64})
    model, loading = transformers.AutoModelForImageTextToText.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(loading.values())
    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    assert all(processor.decode([index]) for index in range(SMALL["vocab_size"]))

    content = [{"type": "image", "image": Image.new("RGB", (56, 56))}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}], tokenize=True, return_dict=True, return_tensors="pt"
    )
    with torch.no_grad():
        chosen = model(**inputs).logits[0].argmax(-1)
    for index in chosen.tolist():
        text = processor.decode([index], skip_special_tokens=True)
        assert text and text.isascii()
