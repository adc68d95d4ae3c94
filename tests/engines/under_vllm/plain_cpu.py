"""The entry point of the platform, which cannot be imported while vLLM is looking for one."""


def platform():
    return "plain_platform.PlainPlatform"
