"""One function a command. Each composes the layers below, then writes its report."""
