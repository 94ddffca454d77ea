"""An ordinary program on OpenAI's client. It dictates a code digit by digit, and prints what the model repeats."""

import json
import re
import sys

from openai import OpenAI

client = OpenAI()
messages = []
for digit in json.load(sys.stdin)["prompt"].split():
    messages.append({"role": "user", "content": f"Say {digit}"})
    reply = client.chat.completions.create(model="any", messages=messages).choices[0].message
    messages.append(reply)
    said = re.search(r"\d", reply.content)
    print(said[0] if said else "?", end="")
