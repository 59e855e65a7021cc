//! The cloud clients' HTTP layer, which forgives two things that `object_store` does not.
//!
//! A bucket accepts keys such as `a//b`, or with a line break, that are no valid `Path`, and one of
//! them fails the whole page of a listing. So listings are mended on their way in: such a key is
//! replaced by a stand-in, which the layers above pass over like any other stray name.
//!
//! A conditional write is not sent again when its connection breaks, and MinIO closes the connection
//! after every write that it refuses. The commit protocol allows for repeats, so here it is.

use async_trait::async_trait;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
    ReqwestConnector,
};
use object_store::path::PathPart;

#[derive(Debug)]
pub(super) struct Tolerant;

impl HttpConnector for Tolerant {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(Mending(ReqwestConnector::default().connect(options)?)))
    }
}

#[derive(Debug)]
struct Mending(HttpClient);

#[async_trait]
impl HttpService for Mending {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let tag = request.uri().query().unwrap_or("").split('&').find_map(|pair| match pair {
            "list-type=2" => Some("<Key>"),
            "comp=list" => Some("<Name>"),
            _ => None,
        });
        let response = self.0.execute(request).await.map_err(|error| match error.kind() {
            HttpErrorKind::Interrupted | HttpErrorKind::Unknown => {
                HttpError::new(HttpErrorKind::Request, error)
            }
            _ => error,
        })?;
        let Some(tag) = tag else { return Ok(response) };
        let (parts, body) = response.into_parts();
        let page = mend(&String::from_utf8_lossy(&body.bytes().await?), tag);
        Ok(HttpResponse::from_parts(parts, page.into()))
    }
}

fn mend(page: &str, tag: &str) -> String {
    let mut pieces = page.split(tag);
    let mut mended = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (key, rest) = piece.split_at(piece.find('<').unwrap_or(piece.len()));
        let parts = key.split('/').map(|part| if is_valid(part) { part } else { "\u{fffd}" });
        mended.extend([tag, &parts.collect::<Vec<_>>().join("/"), rest]);
    }
    mended
}

/// Whether this XML text is a valid part of a path.
fn is_valid(part: &str) -> bool {
    let is_printable = |reference: &str| {
        let digits = reference.split(';').next().unwrap_or_default();
        let code = digits.strip_prefix('x').map_or(digits.parse(), |x| u32::from_str_radix(x, 16));
        code.ok().and_then(char::from_u32).is_some_and(|c| !c.is_ascii_control())
    };
    !part.is_empty() && PathPart::parse(part).is_ok() && part.split("&#").skip(1).all(is_printable)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_invalid_parts_are_replaced() {
        let page = "<L><Key>a/b&#34;</Key><Key>a//b</Key><Key>a/x&#xA;y/..</Key><Key>a/</Key></L>";
        let mended = "<L><Key>a/b&#34;</Key><Key>a/?/b</Key><Key>a/?/?</Key><Key>a/?</Key></L>";
        assert_eq!(mend(page, "<Key>"), mended.replace('?', "\u{fffd}"));
    }
}
