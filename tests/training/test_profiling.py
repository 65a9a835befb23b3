import pytest

from jaxdqn.training.profiling import summarize_phases


@pytest.mark.parametrize(
    ("seconds", "bottleneck", "fractions"),
    [
        (
            {"emulator": 3, "learner": 1, "saving": 0.5},
            "emulator",
            "emulator 60%, learner 20%, saving 10%",
        ),
        ({"emulator": 1, "learner": 3}, "learner", "emulator 20%, learner 60%"),
        ({"actors": 3, "actors_emulator": 4, "learner": 1}, "actors", "actors 60%, learner 20%"),
    ],
)
def test_summary_names_the_bottleneck(seconds, bottleneck, fractions):
    row = {f"seconds/{name}": value for name, value in seconds.items()}
    bottleneck_sentence, fractions_sentence = summarize_phases([row, row], 10).split(". ")
    assert bottleneck in bottleneck_sentence and fractions_sentence.endswith(f": {fractions}")
