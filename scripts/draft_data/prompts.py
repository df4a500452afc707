"""The questions and tasks in the training requests."""


def _lines(text: str) -> list[str]:
    return [part.strip() for part in text.replace("\n", "|").split("|") if part.strip()]


DESCRIBE = _lines("""
Describe this image. | Describe the image in detail. | Can you describe this image?
Describe this picture in detail. | Describe the picture. | Give a detailed description of the image.
What do you see in this picture? Explain in detail. | Tell me everything about this image.
Please provide a thorough description of this photo. | Explain what is shown here, in detail.
Describe this for someone who cannot see it. | Write a long caption for this image.
Analyze the image in a comprehensive and detailed manner. | Describe the following image.
What is happening in this image? Describe it fully. | Write a paragraph about this picture.
Can you elaborate on the elements of the picture provided? | describe this
""")

ABOUT_PICTURES = _lines("""
What is in this image? | What is this? Explain. | Describe the colors and the lighting.
Write a short story inspired by this image. | Write a poem about this picture.
Describe the background and the foreground. | List the objects that you can see and describe each.
Where might this have been taken, and why do you think so? | What mood does it convey, and why?
Are there any people here? Describe what they are wearing and doing.
What is unusual or interesting about this image? | Write a social media post for this photo.
Tell me some facts about the subject of this image. | Describe the composition and the style.
How could this photo be improved? | What might happen next? Explain your reasoning.
Briefly describe the image. | Write an advertisement for what is shown.
Describe the image as JSON. | What is the history of the thing in this picture?
Imagine a person standing in this scene. Describe them and their surroundings.
""")

ABOUT_TEXT = _lines("""
Transcribe the text in this image. | Summarize this. | What does this say? Explain it.
What are the key points? | Explain this step by step. | Convert this to a markdown table.
What conclusions can be drawn from this? | What is this used for, and how do I use it?
Describe the layout. | Write a short report based on this. | Which value is the highest, and why?
""")

TOPICS = _lines("""
climate change | machine learning | the Roman Empire | healthy eating | photosynthesis | football
the solar system | remote work | jazz music | electric cars | the internet | gardening | sleep
personal finance | volcanoes | the human heart | democracy | video games | ocean life | friendship
learning a language | city planning | databases | renewable energy | the French Revolution | chess
cooking pasta | public speaking | vaccines | black holes | photography | travel in Japan | yoga
computer security | inflation | dogs | modern art | running a business | evolution | the weather
a family dinner | a busy street | a wedding | a day at the beach | a classroom | a football match
""")

TEXT_TASKS = _lines("""
Explain {} in detail. | Write a short essay about {}. | Write a story about {}.
What are the advantages and disadvantages of {}? | Give me five tips about {}.
Write an email to a colleague about {}. | Tell me about {}. | Describe a photograph of {}.
Explain {} to a child. | Write a Python program related to {}. | Write a poem about {}.
""")
