from raysegda.config.parts import idle_steps

__all__ = ["idle_steps"]
