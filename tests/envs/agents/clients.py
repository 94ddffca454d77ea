"""Programs that know nothing of Winnow, on the real clients and on OpenAI's Agents SDK: `python clients.py NAME`."""

import json
import sys


def on_openai(prompt):
    from openai import OpenAI

    client = OpenAI()
    messages = [{"role": "user", "content": prompt}]
    chunks = client.chat.completions.create(model="gpt-5", messages=messages, temperature=0.2, stream=True)
    said = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    messages += [{"role": "assistant", "content": said}, {"role": "user", "content": prompt}]
    return client.chat.completions.create(model="gpt-5", messages=messages).choices[0].message.content


def on_anthropic(prompt):
    from anthropic import Anthropic

    client = Anthropic()
    messages = [{"role": "user", "content": prompt}]
    with client.messages.stream(model="claude", max_tokens=100, messages=messages) as stream:
        messages += [{"role": "assistant", "content": stream.get_final_message().content}, messages[0]]
    return client.messages.create(model="claude", max_tokens=100, messages=messages).content[0].text


def on_agents_sdk(prompt):
    from agents import Agent, Runner, function_tool

    @function_tool
    def look() -> str:
        """Looks."""
        return prompt

    return Runner.run_sync(Agent(name="Solver", tools=[look]), "Go").final_output


if __name__ == "__main__":
    print(globals()[sys.argv[1]](json.load(sys.stdin)["prompt"]))
