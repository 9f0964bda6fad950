"""faster-whisper in a process of its own. Each line names some WAV files, and is answered with their texts."""

import json
import sys

import numpy as np
from faster_whisper import BatchedInferencePipeline, WhisperModel, decode_audio

from benchmarks.processes import answerer
from benchmarks.speech import RATE


def main() -> None:
    """The arguments are the converted model, its compute type and the number of threads."""
    folder, compute_type, threads = sys.argv[1:]
    answer = answerer()
    pipeline = BatchedInferencePipeline(
        WhisperModel(folder, "cpu", compute_type=compute_type, cpu_threads=int(threads))
    )
    for line in sys.stdin:
        recordings = [decode_audio(file) for file in json.loads(line)]
        # Its way to batch: as clips of one recording. It joins those that fit into one window, so each fills its own.
        windows = [np.pad(samples, (0, 30 * RATE - len(samples))) for samples in recordings]
        clips = [{"start": 30 * index, "end": 30 * (index + 1)} for index in range(len(windows))]
        segments, _ = pipeline.transcribe(
            np.concatenate(windows), "en", beam_size=1, temperature=0, clip_timestamps=clips, batch_size=len(clips)
        )
        answer([segment.text for segment in segments])


if __name__ == "__main__":
    main()
