"""`specdec bench`: that the peers do the same work, and that the figures add up."""

import json
import threading
from collections import Counter
from dataclasses import replace

import pytest
from tiny import DATA, SENTENCES

import specdec
from specdec.cli.main import main
from specdec.evaluation.bench import Outcome, Setup, ctranslate2_peer, ours, transformers_peer
from specdec.evaluation.bench import plan as planning
from specdec.evaluation.bench import run as benchmark
from specdec.evaluation.bench.plan import GREEDY, plan_benchmark
from specdec.evaluation.bench.report import compare
from specdec.evaluation.bench.run import Measurement
from specdec.io.reading import Input
from specdec.loaders.opening import open_verifier
from specdec.options import Options
from specdec.preprocess import Preprocessor

SAMPLE = str(DATA / "sentences.en")
T5 = "google-t5/t5-small"


def test_a_whole_run(tmp_path, capfd):
    prefix, path = "translate English to German: ", tmp_path / "report.json"
    flags = ["--limit", "3", "--batch-size", "2", "--repeats", "2", "--threads", "1"]
    flags += ["--device", "cpu", "--prefix", prefix, "--json", str(path)]
    assert main(["bench", T5, "-i", SAMPLE, *flags]) == 0
    table, report = capfd.readouterr().out, json.loads(path.read_text())

    assert (report["format"], report["format_version"]) == ("specdec-bench", 1)
    assert {"specdec", "torch", "transformers", "ctranslate2"} <= report["versions"].keys()
    assert report["hardware"]["cpu"] in table
    systems = {system["name"]: system for system in report["systems"]}
    assert list(systems) == [GREEDY, "specdec auto", "transformers", "ctranslate2"]
    results = specdec.load(T5).generate(SENTENCES[:3], prefix=prefix)
    for name, system in systems.items():
        assert f"| {name} " in table
        assert system["tokens"] == sum(len(result.token_ids) for result in results)
        assert system["equal_to_greedy"] == 3
        assert len(system["batch_seconds"]) == 4
        assert (system["encoder_seconds"] is not None) == name.startswith("specdec")
    assert systems[GREEDY]["tokens_per_pass"] == 1
    # The weights alone are 242 MB. Only its own process can keep torch out of a peer's figure.
    assert (
        200e6 < systems["ctranslate2"]["peak_memory_bytes"] < systems[GREEDY]["peak_memory_bytes"]
    )


RULE_SETS = [
    {"max_new_tokens": 9},
    {"max_new_tokens": 14, "min_new_tokens": 4, "no_repeat_ngram_size": 3},
    {"max_new_tokens": 14, "min_new_tokens": 14},
]


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("bart", {}),
        ("bart", {"forced_bos_token_id": 0}),
        ("mbart", {"source_lang": "en_XX", "target_lang": "de_DE"}),
        ("marian", {}),
        ("pegasus", {}),
        ("mbart50", {"source_lang": "en_XX", "target_lang": "de_DE"}),
        ("m2m100", {"source_lang": "en", "target_lang": "de"}),
        ("nllb", {"source_lang": "eng_Latn", "target_lang": "deu_Latn"}),
    ],
)
def test_the_peers_follow_the_same_rules(name, first, tiny, tmp_path):
    model = str(tiny(name, encoder_attention_heads=2, encoder_ffn_dim=40))
    checkpoint = open_verifier(model)
    ctranslate2_peer.convert(model, str(tmp_path))
    for rules in RULE_SETS:
        options = Options(**first, **rules)
        tasks = [Preprocessor(checkpoint, options).request(Input("", text)) for text in SENTENCES]
        sources = [task.source for task in tasks]
        setup = Setup(model, "cpu", "float32", 1, options, tasks[0].rules)
        greedy = ours.Runner(setup, "none").run(sources).outputs
        assert transformers_peer.Runner(setup).run(sources).outputs == greedy
        assert ctranslate2_peer.Runner(setup, str(tmp_path)).run(sources).outputs == greedy


def test_the_thread_that_loads_ctranslate2_leaves_no_openmp_team_behind(monkeypatch):
    def loading_thread(*arguments, **settings):
        return threading.current_thread()

    monkeypatch.setattr(ctranslate2_peer.ctranslate2, "Translator", loading_thread)
    assert not ctranslate2_peer.load_translator("folder", "cpu", "int8", 2).is_alive()


def test_the_peers_search_with_beams(tiny, tmp_path):
    model = str(tiny("bart", encoder_attention_heads=2, encoder_ffn_dim=40))
    ctranslate2_peer.convert(model, str(tmp_path))
    options = Options(beam=3, min_new_tokens=8, max_new_tokens=8, forced_eos_token_id="none")
    preprocessor = Preprocessor(open_verifier(model), options)
    sources = [preprocessor.request(Input("", text)).source for text in SENTENCES]
    setup = Setup(
        model, "cpu", "float32", 1, options, preprocessor.rules, beams=preprocessor.settings.beams
    )
    found = ours.Runner(setup, "none").run(sources).outputs
    assert transformers_peer.Runner(setup).run(sources).outputs == found
    assert ctranslate2_peer.Runner(setup, str(tmp_path)).run(sources).outputs == found
    greedy = replace(setup, options=options.without_beams(), beams=None)
    assert ours.Runner(greedy, "none").run(sources).outputs != found


def test_the_peers_sample_as_they_are_told(tiny, tmp_path):
    model = str(tiny("bart", encoder_attention_heads=2, encoder_ffn_dim=40))
    ctranslate2_peer.convert(model, str(tmp_path))
    rules = Options(max_new_tokens=1, forced_eos_token_id="none")
    task = Preprocessor(open_verifier(model), rules).request(Input("", SENTENCES[0]))
    for narrowing in ({"top_k": 3}, {"top_p": 0.3}, {"temperature": 0.3}):
        options = Options(sample=True, seed=1, **narrowing)
        setup = Setup(model, "cpu", "float32", 1, options, task.rules)
        runners = [ours.Runner(setup, "none"), transformers_peer.Runner(setup)]
        runners.append(ctranslate2_peer.Runner(setup, str(tmp_path)))
        own, *others = (
            Counter(token for [token] in runner.run([task.source] * 200).outputs)
            for runner in runners
        )
        assert 1 < len(own) < 30
        assert all((own & other).total() > 160 for other in others)


def test_assisted_generation_uses_its_assistant_and_is_greedy(tiny):
    model, options = str(tiny("t5")), Options(max_new_tokens=12, block_size=3)
    plan = plan_benchmark(
        model,
        [Input("", SENTENCES[0])],
        options,
        drafters=["copy", model],
        peers=["assisted"],
        device="cpu",
        dtype="float32",
        threads=1,
    )
    assert (plan.peers, plan.assistants) == ([], [model])
    peer, passes = transformers_peer.Runner(plan.setup, model), []
    peer.model.decoder.register_forward_hook(lambda *_: passes.append(1))
    expected = ours.Runner(plan.setup, model).run(plan.batches[0])
    assert peer.run(plan.batches[0]).outputs == expected.outputs
    assert len(passes) == expected.passes < len(expected.outputs[0])


def test_sampled_systems_are_compared_by_their_time_a_token():
    systems = [measured(GREEDY, [[1, 2, 3, 4]], [4.0]), measured("brief", [[9]], [2.0])]
    plain, _ = compare(systems, batch_count=1, dtype="float32", sampled=True)
    assert plain["speed_up_over"] == {"brief": {"ratio": 2.0, "inputs": 1}}


def measured(name, outputs, seconds, lossy=False):
    return Measurement(name, lossy, [Outcome([output]) for output in outputs], seconds)


def test_in_float32_only_outputs_equal_to_greedy_count():
    greedy = measured(GREEDY, [[1, 2], [3]], [4.0, 6.0])
    greedy.outcomes = [replace(o, passes=1, encoder_seconds=1.0) for o in greedy.outcomes]
    systems = [
        greedy,
        measured("half right", [[1, 2], [9]], [8.0, 0.1]),
        measured("all wrong", [[9], [9]], [0.1, 0.1]),
        measured("relaxed", [[9], [9]], [2.0, 3.0], lossy=True),
    ]
    ours, half_right, *_ = compare(systems, batch_count=2, dtype="float32")
    assert ours["speed_up_over"] == {
        "half right": {"ratio": 2.0, "inputs": 1},
        "all wrong": {"ratio": None, "inputs": 0},
        "relaxed": {"ratio": 0.5, "inputs": 2},
    }
    assert (ours["seconds"], ours["median_seconds"], ours["p95_seconds"]) == (10, 5, 5.9)
    assert (ours["encoder_seconds"], ours["decoder_seconds"], ours["tokens_per_pass"]) == (
        2,
        8,
        1.5,
    )
    assert half_right["equal_to_greedy"] == 1
    in_bfloat16 = compare(systems, batch_count=2, dtype="bfloat16")[0]
    assert in_bfloat16["speed_up_over"]["all wrong"]["inputs"] == 2


def test_a_peer_that_cannot_run_is_left_out_unless_it_was_named(tiny, caplog):
    options = Options(begin_suppress_tokens=[5], max_new_tokens=2)
    plan = plan_benchmark(
        str(tiny("bart")),
        [Input("", "a")],
        options,
        drafters=[],
        peers=["ctranslate2"],
        device="cpu",
        dtype="float32",
        threads=1,
    )
    plan = replace(plan, own_systems=[])  # spares starting our own process
    with pytest.raises(specdec.SpecDecError, match=r"ctranslate2 failed.*begin_suppress_tokens"):
        benchmark.measure(plan, 0, on_batch=print)
    assert benchmark.measure(replace(plan, peers_were_named=False), 0, on_batch=print) == []
    assert "going on without a peer" in caplog.text


def test_relaxed_acceptance_is_labelled_and_greedy_stays_strict(tiny, capfd):
    flags = ["--beta", "99", "--tau", "9", "--block-size", "4", "--peers", "--json", "-"]
    assert main(["bench", str(tiny("bart")), "-i", SAMPLE, *flags]) == 0
    greedy, relaxed = json.loads(capfd.readouterr().out)["systems"]
    assert (greedy["lossy"], greedy["tokens_per_pass"], relaxed["lossy"]) == (False, 1, True)
    assert relaxed["equal_to_greedy"] < len(SENTENCES)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--limit", "0"], "--limit"),
        (["--repeats", "0"], "--repeats"),
        (["-i", "/dev/null"], "no text"),
        (["--json", SAMPLE], "it is an input"),
        (["--drafter", "none", "--beta", "3"], "--drafter none"),
        (["--drafter", "self", "--beam", "2", "--beta", "3"], "beam search"),
        (["--peers", "assisted"], "a Hugging Face model"),
        (["--peers", "assisted", "--batch-size", "2"], "--batch-size 1 only"),
        (["--peers", "ctranslate2"], "[ctranslate2]"),
        (["--beam", "2", "--nbest", "2"], "no --nbest"),
        (["--metric", "rouge"], "needs references"),
        (["--sweep", "99"], "more than the 16 inputs"),
        (["--json", "a", "--report", "./a"], "the same place"),
        (["-i", "/dev/null", "-r", SAMPLE, "--report", SAMPLE], "it is an input"),
    ],
)
def test_mistakes(flags, message, tiny, capfd, monkeypatch):
    monkeypatch.setattr(planning, "find_spec", lambda name: None)
    model = str(tiny("bart"))
    capfd.readouterr()
    assert main(["bench", model, "-i", SAMPLE, *flags]) == 2
    out, err = capfd.readouterr()
    assert not out
    assert message in err.splitlines()[-1]
