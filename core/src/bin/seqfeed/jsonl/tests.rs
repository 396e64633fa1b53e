use super::*;

fn read(text: &str) -> Result<Vec<JsonDocument>, BadLine> {
    read_by(text.as_bytes(), "id")
}

fn read_by(input: impl Read, key_field: &str) -> Result<Vec<JsonDocument>, BadLine> {
    let reader = DocumentReader::new(input, Path::new("-"), key_field);
    reader.unwrap().collect()
}

#[test]
fn a_key_is_a_strings_text_or_a_number_as_written() {
    let text =
        "{\"id\":\"caf\\u00e9\"}\n\n \t\n {\"id\" : 12345678901234567890123 } \n{\"id\":-1.50}";
    let documents = read(text).unwrap();
    let keys = Vec::from_iter(documents.iter().map(|document| &document.key));
    assert_eq!(keys, ["café", "12345678901234567890123", "-1.50"]);
    assert_eq!(documents[1].json, r#"{"id" : 12345678901234567890123 }"#);
}

#[test]
fn a_bad_line_is_named_by_number_and_cause() {
    let long_key = format!(r#"{{"id":"{}"}}"#, "k".repeat(MAX_KEY_BYTES + 1));
    let cases = [
        (r#"[{"id":1}]"#, "it is not a JSON object"),
        ("{", "it ends before its object does"),
        (
            r#"{"id":1,}"#,
            "it is not valid JSON at column 9: trailing comma",
        ),
        (
            r#"{"id":1} {"id":2}"#,
            "it is not valid JSON at column 10: trailing characters",
        ),
        (
            r#"{"ID":1}"#,
            r#"it has no field "id"; its fields include ["ID"]"#,
        ),
        ("// exported on Monday", "it is a comment"),
        ("```json", "it is a Markdown code fence"),
        (
            r#"{"id":NaN}"#,
            "it is not valid JSON at column 7: JSON has no NaN",
        ),
        (
            r#"{"id":-Infinity}"#,
            "it is not valid JSON at column 8: JSON has no NaN",
        ),
        (r#"{"id":null}"#, r#"its field "id" must be"#),
        (r#"{"id":""}"#, r#"its field "id" must be"#),
        (r#"{"id":"\ud800"}"#, r#"its field "id" must be"#),
        (&long_key, "the key has 16385 bytes"),
    ];
    for (line, cause) in cases {
        let message = read(&format!("{{\"id\":0}}\r\n\r\n{line}\r\n"))
            .unwrap_err()
            .to_string();
        assert!(
            message.starts_with(&format!("line 3: {cause}")),
            "{message}"
        );
    }
}

#[test]
fn a_key_may_be_nested_and_a_name_with_a_dot_comes_first() {
    for (json, path, key) in [
        (r#"{"a":{"b":{"c":7}}}"#, "a.b.c", "7"),
        (r#"{"a":{"b":"nested"},"a.b":"top"}"#, "a.b", "top"),
        (r#"{"a":{"b.c":1},"a.b":{"c":2}}"#, "a.b.c", "2"),
        (r#"{"a":{"b.c":1},"a.b":{"d":2}}"#, "a.b.c", "1"),
        (r#"{"a":[{"id":1},{"id":2}]}"#, "a.1.id", "2"),
        (r#"{"_id": { "$oid" : "5f"}}"#, "_id.$oid", "5f"),
    ] {
        assert_eq!(read_by(json.as_bytes(), path).unwrap()[0].key, key);
    }
    for (json, cause) in [
        (r#"{"a":{"ID":1}}"#, r#"its fields include ["a.ID"]"#),
        (r#"{"a":"id"}"#, r#"its fields include ["a"]"#),
        (r#"{"a":{"id":{}}}"#, r#"its field "a.id" must be"#),
    ] {
        let message = read_by(json.as_bytes(), "a.id").unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

/// Gives one byte at each read, as a slow pipe may.
struct Trickle<'a>(&'a [u8]);

impl Read for Trickle<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let length = out.len().min(1);
        self.0.read(&mut out[..length])
    }
}

#[test]
fn an_array_gives_the_same_documents_however_it_is_laid_out() {
    let expected = [r#"{"id":"a \"}] \\","n":[1.50,{}]}"#, r#"{"id":"é Ģ"}"#];
    let pretty = "\n[\n\t{\n  \"id\": \"a \\\"}] \\\\\",\n  \"n\": [ 1.50, { } ]\n  } ,\n {\"id\":\"é Ģ\"}\n]\n";
    for text in [
        format!("[{}]", expected.join(",")),
        format!("[{}] [][{}]", expected[0], expected[1]),
        format!("\u{feff}{pretty}"),
        pretty.replace('\n', "\r\n"),
        pretty.replace('\n', "\r"),
    ] {
        for documents in [read(&text), read_by(Trickle(text.as_bytes()), "id")] {
            let documents = documents.unwrap();
            assert!(documents.iter().map(|it| &it.json).eq(expected), "{text}");
        }
    }
    assert_eq!(read(" [ ]\n").unwrap(), []);
}

#[test]
fn a_bad_element_is_named_by_number_line_and_cause() {
    for (rest, expected) in [
        ("", "element 2 (line 3): the file ends before its array"),
        (
            ",{\"id\"",
            "element 2 (line 3): it is not valid JSON on line 3: EOF",
        ),
        (",]", "element 2 (line 3): the array has a comma after"),
        ("{\"id\":2}]", "element 2 (line 3): a comma, or the end"),
        (",\n[2]]", "element 2 (line 4): it is not a JSON object"),
        (
            ",{\n\"id\":2 3}]",
            "element 2 (line 3): it is not valid JSON on line 4",
        ),
        (
            ",{\"id\":\"2}\n]",
            "element 2 (line 3): it is not valid JSON",
        ),
        (",{\"ID\":2}]", "element 2 (line 3): it has no field"),
        ("]\n{\"id\":2}", "line 4: something else follows the array"),
    ] {
        let message = read(&format!("[{{\n\"id\":1}}\n{rest}")).unwrap_err();
        assert!(message.to_string().starts_with(expected), "{message}");
    }
    let message = read_by(&b"[{\"id\":\"caf\xe9\"}]"[..], "id").unwrap_err();
    assert!(message.to_string().contains("Latin-1"), "{message}");
}

#[test]
fn an_endless_array_is_read_as_it_comes_and_an_endless_element_is_refused() {
    let input = br#"[{"id":1},{"id":""#.chain(io::repeat(b'k'));
    let mut objects = ObjectReader::new(input, 100).unwrap();
    let mut next = || objects.next_with(|it| Ok::<_, JsonLineError>(it.json.to_owned()));
    assert_eq!(next().unwrap().unwrap(), r#"{"id":1}"#);
    let message = next().unwrap().unwrap_err().to_string();
    assert_eq!(message, "element 2 (line 1): it is longer than 100 bytes");
}

#[test]
fn another_format_is_refused_by_its_name() {
    let cases: [(&[u8], &str, &str); 12] = [
        (b"id,name\n1,a\n", "-", "CSV"),
        (b"\xef\xbb\xbf\"id\";\"name\"\r\n", "a.json", "CSV"),
        (b"A title\nid,name\n", "a.CSV", "CSV"),
        (b"\xff\xfei\0d\0\t\0n\0\n\0", "a.txt", "TSV"),
        (b"<?xml version=\"1.0\"?>", "-", "XML"),
        (b"- id: 1\n", "a.yml", "YAML"),
        (b"PK\x03\x04\x14\0", "a.xlsx", "a spreadsheet,"),
        (b"PK\x03\x04\x14\0", "-", "a spreadsheet or a zip"),
        (b"\xd0\xcf\x11\xe0\xa1", "-", "a spreadsheet"),
        (b"PAR1\x15\0", "-", "Parquet"),
        (b"SQLite format 3\0", "a.db", "SQLite"),
        (b"\x1f\x8b\x08\0", "a.jsonl.gz", "compressed with gzip"),
    ];
    for (bytes, path, name) in cases {
        let refusal = DocumentReader::new(bytes, Path::new(path), "id").err();
        let message = refusal.unwrap().to_string();
        assert!(message.contains(name), "{path}: {message}");
    }
    // JSON is read whatever the file is called.
    let json = "\u{a0}{\"id\":1,\"n\":2}\n".as_bytes();
    let reader = DocumentReader::new(json, Path::new("a.csv"), "id").unwrap();
    assert_eq!(reader.map(Result::unwrap).count(), 1);
}
