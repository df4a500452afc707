"""Converts a PDF with Docling's VLM pipeline, through a server of Granite-Docling.

It fails unless every page converts and the Markdown holds each of the given texts.
"""

import argparse
import sys

import requests
from docling.datamodel.base_models import ConversionStatus, InputFormat
from docling.datamodel.pipeline_options import VlmConvertOptions, VlmPipelineOptions
from docling.datamodel.vlm_engine_options import ApiVlmEngineOptions, VlmEngineType
from docling.document_converter import DocumentConverter, PdfFormatOption
from docling.pipeline.vlm_pipeline import VlmPipeline


def converter_for(url: str) -> DocumentConverter:
    model = requests.get(f"{url}/v1/models", timeout=30).json()["data"][0]["id"]
    engine = ApiVlmEngineOptions(
        engine_type=VlmEngineType.API,
        url=f"{url}/v1/chat/completions",
        # The layout tags are special tokens. Docling's own limit of 8192 is the whole context.
        params={"model": model, "skip_special_tokens": False, "max_tokens": 4096},
        timeout=900,
    )
    options = VlmPipelineOptions(
        vlm_options=VlmConvertOptions.from_preset("granite_docling", engine_options=engine),
        enable_remote_services=True,
    )
    pdf = PdfFormatOption(pipeline_cls=VlmPipeline, pipeline_options=options)
    return DocumentConverter(format_options={InputFormat.PDF: pdf})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="such as http://127.0.0.1:8000")
    parser.add_argument("pdf")
    parser.add_argument("texts", nargs="+", help="texts that the PDF is known to hold")
    args = parser.parse_args()

    result = converter_for(args.url).convert(args.pdf)
    if result.status != ConversionStatus.SUCCESS:
        sys.exit(f"the conversion ended as {result.status.value}: {result.errors}")
    print(markdown := result.document.export_to_markdown())
    if missing := [text for text in args.texts if text not in markdown]:
        sys.exit(f"the Markdown lacks {missing}")
    print(f"\n{result.document.num_pages()} pages, with all {len(args.texts)} texts")


if __name__ == "__main__":
    main()
