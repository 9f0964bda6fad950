"""llama.cpp's own converter, from the source folder that LLAMA_CPP_SOURCE names.

It brings its own `gguf` package, so it runs in another process: this file, as a script. That imports it once, and
forks for each conversion.
"""

import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

SOURCE = os.environ.get("LLAMA_CPP_SOURCE")


class Converter:
    def __init__(self):
        command = [sys.executable, "-P", __file__]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def __call__(self, folder, file, *flags):
        """Writes `file`, in float32 unless the flags say otherwise. It has a tokenizer only if the folder has."""
        log = file.with_suffix(".log")
        arguments = [folder, "--outfile", file, "--outtype", "f32", *flags]
        print(json.dumps([str(log), *map(str, arguments)]), file=self._process.stdin, flush=True)
        status = self._process.stdout.readline().strip()
        assert status == "0", log.read_text()[-3000:] if status else "the converter did not start"
        return file

    def quantize(self, file, kind, *flags):
        """A copy from llama.cpp's own quantizer, which must have been built in its source folder."""
        out = file.with_stem(f"{file.stem}-{kind}")
        command = [Path(SOURCE, "build/bin/llama-quantize"), "--allow-requantize", *flags, file, out, kind, "1"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        return out

    def close(self):
        self._process.communicate()


def _convert(converter, log, arguments):
    with open(log, "w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    write = converter.ModelBase.write

    def write_without_vocabulary(model):
        model.set_vocab = lambda: None
        write(model)

    if not Path(arguments[0], "tokenizer_config.json").exists():
        converter.ModelBase.write = write_without_vocabulary
    sys.argv = ["convert_hf_to_gguf.py", *arguments]
    converter.main()


def _serve():
    sys.dont_write_bytecode = True
    sys.path.insert(0, SOURCE)
    import convert_hf_to_gguf as converter

    for line in sys.stdin:
        log, *arguments = json.loads(line)
        if (child := os.fork()) == 0:
            try:
                _convert(converter, log, arguments)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        print(os.waitpid(child, 0)[1], flush=True)


if __name__ == "__main__":
    _serve()
