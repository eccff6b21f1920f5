"""`specdec bench`: that the peers do the same work, and that the figures add up."""

import json
import threading
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
from tiny import DATA, SENTENCES

import specdec
from specdec.cli.console import progress_bar
from specdec.cli.main import main
from specdec.evaluation import harness
from specdec.evaluation.bench import run as benchmark
from specdec.evaluation.bench.report import system_figures
from specdec.evaluation.bench.run import PLAIN, Benchmark
from specdec.evaluation.harness import Measurement, ctranslate2_peer, ours, transformers_peer
from specdec.io.reading import Input
from specdec.loaders.opening import open_verifier
from specdec.options import Options

SAMPLE = str(DATA / "sentences.en")
T5 = "google-t5/t5-small"


def prepared(model, options, texts=SENTENCES):
    """A setup, and the texts as token ids."""
    plain = specdec.Generator.open(open_verifier(model), "none", "cpu")
    sources = [source.tokens for source in plain.tokenize([Input("", t) for t in texts], options)]
    return ours.setup_like(plain, model, options, 1), sources


def benchmark_of(model, options, drafters, peers, text=SENTENCES[0]):
    plain = specdec.Generator.open(open_verifier(model), "none", "cpu")
    setup = ours.setup_like(plain, model, options, 1)
    return Benchmark(plain, setup, [Input("", text)], drafters, peers)


def test_a_whole_run(tmp_path, capfd):
    prefix, path = "translate English to German: ", tmp_path / "report.json"
    flags = ["--limit", "3", "--batch-size", "2", "--repeats", "2", "--threads", "1"]
    flags += ["--device", "cpu", "--prefix", prefix, "--json", str(path)]
    assert main(["bench", T5, "-i", SAMPLE, *flags]) == 0
    table, report = capfd.readouterr().out, json.loads(path.read_text())

    assert (report["format"], report["format_version"]) == ("specdec-bench", 2)
    assert {"specdec", "torch", "transformers", "ctranslate2"} <= report["versions"].keys()
    assert report["hardware"]["cpu"] in table
    systems = {system["name"]: system for system in report["systems"]}
    assert list(systems) == [PLAIN, "specdec auto", "transformers", "ctranslate2"]
    results = specdec.load(T5).generate(SENTENCES[:3], prefix=prefix)
    for name, system in systems.items():
        assert f"| {name} " in table
        assert system["tokens"] == sum(len(result.token_ids) for result in results)
        assert system["equal_to_greedy"] == 3
        assert len(system["batch_seconds"]) == 4
        assert (system["encoder_seconds"] is not None) == name.startswith("specdec")
    assert systems[PLAIN]["tokens_per_pass"] == 1
    # The weights alone are 242 MB. Only its own process can keep torch out of a peer's figure.
    assert 200e6 < systems["ctranslate2"]["peak_memory_bytes"] < systems[PLAIN]["peak_memory_bytes"]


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
    ctranslate2_peer.convert(model, str(tmp_path))
    for rules in RULE_SETS:
        setup, sources = prepared(model, Options(**first, **rules))
        greedy = ours.load(setup, "none")(sources).outputs
        assert transformers_peer.Runner(setup)(sources).outputs == greedy
        assert ctranslate2_peer.Runner(setup, str(tmp_path))(sources).outputs == greedy


def test_the_thread_that_loads_ctranslate2_leaves_no_openmp_team_behind(monkeypatch):
    def loading_thread(*arguments, **settings):
        return threading.current_thread()

    monkeypatch.setattr(ctranslate2_peer.ctranslate2, "Translator", loading_thread)
    assert not ctranslate2_peer.load_translator("folder", "cpu", "int8", 2).is_alive()


def test_the_peers_search_with_beams(tiny, tmp_path):
    model = str(tiny("bart", encoder_attention_heads=2, encoder_ffn_dim=40))
    ctranslate2_peer.convert(model, str(tmp_path))
    options = Options(beam=3, min_new_tokens=8, max_new_tokens=8, forced_eos_token_id="none")
    setup, sources = prepared(model, options)
    found = ours.load(setup, "none")(sources).outputs
    assert transformers_peer.Runner(setup)(sources).outputs == found
    assert ctranslate2_peer.Runner(setup, str(tmp_path))(sources).outputs == found
    greedy = replace(setup, options=options.without_beams(), beams=None)
    assert ours.load(greedy, "none")(sources).outputs != found


def test_the_peers_sample_as_they_are_told(tiny, tmp_path):
    model = str(tiny("bart", encoder_attention_heads=2, encoder_ffn_dim=40))
    ctranslate2_peer.convert(model, str(tmp_path))
    rules = {"max_new_tokens": 1, "forced_eos_token_id": "none"}
    for narrowing in ({"top_k": 3}, {"top_p": 0.3}, {"temperature": 0.3}):
        options = Options(sample=True, seed=1, **rules, **narrowing)
        setup, sources = prepared(model, options, SENTENCES[:1])
        runners = [ours.load(setup, "none"), transformers_peer.Runner(setup)]
        runners.append(ctranslate2_peer.Runner(setup, str(tmp_path)))
        own, *others = (
            Counter(token for [token] in runner(sources * 200).outputs) for runner in runners
        )
        assert 1 < len(own) < 30
        assert all((own & other).total() > 160 for other in others)


def test_assisted_generation_uses_its_assistant_and_is_greedy(tiny):
    model, options = str(tiny("t5")), Options(max_new_tokens=12, block_size=3, batch_size=1)
    planned = benchmark_of(model, options, ["copy", model], ["assisted"])
    assert (planned.peers, planned.assistants) == ([], [model])
    peer, passes = transformers_peer.Runner(planned.setup, model), []
    peer.model.decoder.register_forward_hook(lambda *_: passes.append(1))
    batch = [planned.sources[0].tokens]
    expected = ours.load(planned.setup, model)(batch)
    assert peer(batch).outputs == expected.outputs
    assert len(passes) == expected.passes < len(expected.outputs[0])


def test_systems_are_compared_by_their_time_a_token():
    plain = Measurement.of([[1, 2], [3]], turn_seconds=[4.0, 6.0], parts={"encode": 2.0})
    plain.accepted_lengths = [[2], [1]]
    report = {
        PLAIN: plain,
        "half right": Measurement.of([[1, 2], [9]], turn_seconds=[8.0, 12.0]),
        "brief": Measurement.of([[9], []], turn_seconds=[2.0, 3.0]),
    }
    own, half_right, _ = (system_figures(name, report, 2) for name in report)
    assert own["speed_up_over"] == {
        "half right": {"ratio": 2.0, "inputs": 2},
        "brief": {"ratio": pytest.approx(1.5), "inputs": 2},
    }
    assert (own["seconds"], own["median_seconds"], own["p95_seconds"]) == (10, 5, 5.9)
    assert (own["encoder_seconds"], own["decoder_seconds"], own["tokens_per_pass"]) == (2, 8, 1.5)
    assert half_right["equal_to_greedy"] == 1


def test_systems_warm_up_and_take_turns_until_the_time_is_up():
    def system(name, turn):
        calls.append(name + "".join(turn))
        return Measurement.of(turn, turn_seconds=[1.0])

    calls, systems = [], {name: partial(system, name) for name in "ab"}
    report = harness.run_experiment(systems, [["1", "2"], ["3"], ["4"]], time_limit=3)
    assert calls == ["a1", "b1", "a12", "b12", "b3", "a3"]
    assert (report["a"].outputs, report["a"].seconds) == (["1", "2", "3"], 2)


def test_a_peer_that_cannot_run_is_left_out_unless_it_was_named(tiny, caplog, monkeypatch):
    # These spare starting a process for our own system, and converting the model.
    monkeypatch.setattr(benchmark, "converted_for_ctranslate2", lambda *_: nullcontext("nowhere"))
    monkeypatch.setattr(benchmark, "PEERS", ["ctranslate2"])
    options = Options(begin_suppress_tokens=[5], max_new_tokens=2)
    named, usual = (
        benchmark_of(str(tiny("bart")), options, [], p) for p in (["ctranslate2"], None)
    )
    named.own = usual.own = {}
    with pytest.raises(specdec.SpecDecError, match=r"ctranslate2 failed.*begin_suppress_tokens"):
        named.measure(0, [], progress_bar)
    assert usual.measure(0, [], progress_bar) == {1: {}}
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
    monkeypatch.setattr(benchmark, "find_spec", lambda name: None)
    model = str(tiny("bart"))
    capfd.readouterr()
    assert main(["bench", model, "-i", SAMPLE, *flags]) == 2
    out, err = capfd.readouterr()
    assert not out
    assert message in err.splitlines()[-1]


def test_a_systems_process_says_that_it_lacks_its_kernels(command, tiny, tmp_path, monkeypatch):
    (tmp_path / "triton.py").write_text("raise ImportError('no Triton')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("SPECDEC_SIMULATE_GPU", "1")
    flags = ["--limit", 1, "--max-new-tokens", 3, "--drafter", "none", "--device", "cpu", "--peers"]
    code, _, err = command("bench", tiny("t5"), "-i", SAMPLE, *flags)
    assert code == 0, err
    assert err.count("going on without Triton") == 1


@pytest.mark.parametrize("endless", [False, True])
def test_recording_is_left_out_of_a_timing_or_owned_up_to(endless, tiny, monkeypatch, caplog):
    """A decode of one pass takes the most tries to get past an engine's checked runs."""
    monkeypatch.setenv("SPECDEC_SIMULATE_GPU", "1")
    generator, counts = specdec.load(tiny("t5"), drafter="none", device="cpu"), []
    generator.backend.fusion.dry_run = lambda *_: None

    def work():
        if endless:
            generator._engine.graphs.forget()
        before = generator.graphs_recorded
        generator.generate(["A dog."], max_new_tokens=1)
        counts.append(generator.graphs_recorded - before)

    ours.timed(generator, lambda: work)
    assert counts[0]
    assert bool(counts[-1]) == ("a timing includes recording" in caplog.text) == endless
