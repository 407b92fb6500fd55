from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from plugins.fast.walks import quicken_walks
from tests.support.tiny import make_model


def test_the_quick_walks_find_and_set_what_torchs_do(tmp_path):
    base = AutoModelForCausalLM.from_pretrained(make_model(tmp_path / "tied", tie_word_embeddings=True))
    model = get_peft_model(base, LoraConfig(target_modules="all-linear"))
    quicken_walks(model)
    model.add_adapter("later", LoraConfig(target_modules=["q_proj"]))
    assert list(map(id, model.parameters())) == [id(parameter) for _, parameter in model.named_parameters()]

    model.train()
    base.lm_head.eval()
    assert all(module.training for module in model.train().modules())
    assert not any(module.training for module in model.eval().modules())
