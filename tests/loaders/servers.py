"""vLLM and vllm-ascend, each as a process in its own environment."""

import json
import subprocess
from pathlib import Path

from transformers_judge import Verdict

_HERE = Path(__file__).parent
_BUILD = _HERE.parents[1] / "build"
NAMES = ("vllm", "vllm-ascend")


class Server:
    def __init__(self, name):
        command = [_BUILD / name / "bin/python", _HERE / f"{name.replace('-', '_')}_worker.py"]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        greeting = self._read()
        self.version = greeting["version"]
        self.architectures = set(greeting["architectures"])

    def judge(self, quantized, decoded, devices=1):
        request = {"quantized": str(quantized), "float": str(decoded), "tensor_parallel": devices}
        print(json.dumps(request), file=self._process.stdin, flush=True)
        answer = self._read()
        outcome = "untried" if answer["verdict"] == "unsupported" else answer["verdict"]
        return Verdict(outcome, answer["detail"])

    def close(self):
        self._process.communicate()

    def _read(self):
        line = self._process.stdout.readline()
        if not line:
            raise SystemExit(f"{self._process.args[1]} ended with {self._process.wait()}")
        return json.loads(line)
