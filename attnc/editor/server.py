"""The language server behind `attnc lsp`."""

from collections.abc import Iterator
from importlib import metadata

from lsprotocol import types
from pygls.lsp.server import LanguageServer
from pygls.workspace import TextDocument

from attnc.dsl.errors import Finding, SpecWarning
from attnc.dsl.recovery import all_errors
from attnc.dsl.source import Source, normalise
from attnc.dsl.spec_file import SpecFile
from attnc.editor.hover import hover

SERVER = LanguageServer("attnc", metadata.version("attnc"))


def _source(document: TextDocument) -> Source:
    return Source(document.path, normalise(document.source))


def _findings(source: Source) -> Iterator[Finding]:
    if errors := all_errors(source):
        yield from errors
        return
    program = SpecFile(source)
    doubts = (doubt for name in program.names for doubt in program.checked(name)[1])
    yield from {str(doubt): doubt for doubt in doubts}.values()


def _diagnostic(document: TextDocument, finding: Finding) -> types.Diagnostic:
    """What is wrong in a file that this one uses is shown at this one's start."""
    span, message = finding.span, f"{finding.message}\n{finding.remedy}".strip()
    line, start, stop = 0, 0, 0
    if span and span.source.name == document.path:
        line, start, stop = span.line - 1, span.column - 1, span.column - 1 + span.length
    elif span:
        message = f"{span}: {message}"
    place = types.Range(types.Position(line, start), types.Position(line, stop))
    severities = types.DiagnosticSeverity
    return types.Diagnostic(
        document.position_codec.range_to_client_units(document.lines, place),
        message,
        severities.Warning if isinstance(finding, SpecWarning) else severities.Error,
        source="attnc",
    )


@SERVER.feature(types.TEXT_DOCUMENT_DID_OPEN)
@SERVER.feature(types.TEXT_DOCUMENT_DID_CHANGE)
def _check(params: types.DidOpenTextDocumentParams | types.DidChangeTextDocumentParams) -> None:
    document = SERVER.workspace.get_text_document(params.text_document.uri)
    found = [_diagnostic(document, finding) for finding in _findings(_source(document))]
    SERVER.text_document_publish_diagnostics(types.PublishDiagnosticsParams(document.uri, found))


@SERVER.feature(types.TEXT_DOCUMENT_DID_CLOSE)
def _forget(params: types.DidCloseTextDocumentParams) -> None:
    cleared = types.PublishDiagnosticsParams(params.text_document.uri, [])
    SERVER.text_document_publish_diagnostics(cleared)


@SERVER.feature(types.TEXT_DOCUMENT_HOVER)
def _hover(params: types.HoverParams) -> types.Hover | None:
    document = SERVER.workspace.get_text_document(params.text_document.uri)
    at = document.position_codec.position_from_client_units(document.lines, params.position)
    text = hover(_source(document), at.line, at.character)
    return types.Hover(types.MarkupContent(types.MarkupKind.Markdown, text)) if text else None
