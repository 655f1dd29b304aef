"""Ask a served model the reworded questions, and count the answers that hold the handbook's fact."""

import argparse
import json
import re
from pathlib import Path

from openai import OpenAI

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("url", nargs="?", default="http://127.0.0.1:8000/v1", help="of `lakemill serve`")
client = OpenAI(base_url=parser.parse_args().url, api_key="unused")
model = client.models.list().data[0].id

rows = [json.loads(line) for line in Path(__file__).with_name("reworded.jsonl").read_text().splitlines()]
right = 0
for row in rows:
    messages = [{"role": "user", "content": row["question"]}]
    reply = client.chat.completions.create(model=model, messages=messages, temperature=0, max_tokens=48)
    answer = " ".join(reply.choices[0].message.content.split())
    is_right = bool(re.search(rf"\b{re.escape(row['must_say'])}(?!\d)", answer, re.IGNORECASE))
    right += is_right
    print(f"{'right' if is_right else 'wrong'}  {row['question']}  {answer}")
print(f"{model}: {right} of {len(rows)} right")
