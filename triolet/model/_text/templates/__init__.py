"""Chat templates: how they are run, what is learnt from them, and how a chat is fitted to one."""
