"""The same agent as an asynchronous function, on Anthropic's client."""

import re

from anthropic import AsyncAnthropic


async def dictate(row):
    code = ""
    messages = []
    async with AsyncAnthropic() as client:  # Each rollout has its own address and key, so it makes its own client.
        for digit in row["prompt"].split():
            messages.append({"role": "user", "content": f"Say {digit}"})
            reply = await client.messages.create(model="any", max_tokens=64, messages=messages)
            messages.append({"role": "assistant", "content": reply.content})
            said = re.search(r"\d", reply.content[0].text)
            code += said[0] if said else "?"
    return code
