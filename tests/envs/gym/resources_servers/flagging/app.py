"""A Gym resources server that flags or fails a rollout as its row says. It runs in Gym's environment."""

from nemo_gym.base_resources_server import BaseVerifyRequest, BaseVerifyResponse, SimpleResourcesServer
from pydantic import ConfigDict


class Request(BaseVerifyRequest):
    treatment: str


class Response(BaseVerifyResponse):
    model_config = ConfigDict(extra="allow")


class Flagging(SimpleResourcesServer):
    async def verify(self, body: Request) -> Response:
        assert body.treatment != "error"
        flags = {"top": {"mask_sample": True}, "nested": {"instance_config": {"mask_sample": True}}}
        reward = sum(body.response.output[-1].generation_token_ids) % 7 / 7
        parts = {"luck": reward - 1, "correctness": 1.0}
        return Response(**body.model_dump() | flags.get(body.treatment, {}), reward=reward, reward_components=parts)


if __name__ == "__main__":
    Flagging.run_webserver()
