"""GuideLLM, a load generator that knows nothing of Triolet, runs clean against it.

python -m benchmarks.guided PATH_TO_GUIDELLM
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks._harness import Verdicts, checkpoint, watched_server
from triolet.model._sources._checkpoint import open_checkpoint


def run_guidellm(program, server, model):
    """Return its counts of requests. Those that are open when the time is up, it cancels."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        options = {
            "backend": f"kind=openai_http,target={server.url}",
            "tokenizer": f"kind=huggingface_auto,model={open_checkpoint(model).folder}",
            "data": "kind=synthetic_text,prompt_tokens=64,output_tokens=32",
            "profile": "kind=concurrent,streams=8",
            "constraint": "kind=max_duration,seconds=15",
            "output": f"kind=json,path={report}",
        }
        flags = [f"--{name}={value}" for name, value in options.items()]
        command = [program, "run", "--disable-console", *flags]
        subprocess.run(command, check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
        return json.loads(report.read_text())["benchmarks"][0]["metrics"]["request_totals"]


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with Verdicts() as check, checkpoint("real") as model, watched_server(model, "") as server:
        totals = run_guidellm(sys.argv[1], server, model)
        check(totals["successful"] and not totals["errored"], f"GuideLLM counted {totals}")
        requests = server.wait_until_idle()["requests"]
        check(not (requests["failed"] or requests["rejected"]), f"Triolet counted {requests}")
        server.check_survived(check)
