"""The engine in this process, on a batch. ENDSTOP_MODEL or an argument of LLM names the model."""

from pydantic import BaseModel

import endstop


class Person(BaseModel):
    name: str
    age: int


texts = ["Ada is 36.", "Bo is 7.", "Chiyo is 81."]
with endstop.LLM() as llm:
    conversations = [[{"role": "user", "content": f"As JSON: {text}"}] for text in texts]
    for reply in llm.chat(conversations, response_format=Person, temperature=0):
        print(repr(Person.model_validate_json(reply["choices"][0]["message"]["content"])))
