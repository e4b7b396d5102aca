//! Several devices in `--device`, and `serve`.

use serde_json::json;

use crate::models::Model;
use crate::quantizing::folder;
use crate::run::assert_refused;

const GENERATE: &str = "generate abc --model model --format q4_0 --tokens 6 --logits logits";

#[test]
fn a_model_split_among_devices_gives_the_logits_of_one() {
    let scratch = folder(&Model::for_folder(), json!({}));
    let [one, three] = ["cpu", "cpu,cpu,cpu"].map(|devices| {
        (scratch.run(&format!("{GENERATE} --device {devices}")).unwrap(), scratch.read("logits"))
    });
    assert!(one == three);
    assert_refused(scratch.run(&format!("{GENERATE} --device cpu,tpu")), &["tpu", "cuda:N"]);
}

#[cfg(not(feature = "remote"))]
#[test]
fn a_build_without_servers_says_which_has_them() {
    let scratch = folder(&Model::for_folder(), json!({}));
    for line in ["serve".to_owned(), format!("{GENERATE} --device iroh://key@127.0.0.1:1")] {
        assert_refused(scratch.run(&line), &["--features remote"]);
    }
}

#[cfg(feature = "remote")]
mod remote {
    use std::io::{BufRead, BufReader, Read};
    use std::process::{Child, Command, Stdio};

    use burn::tensor::Tensor;
    use burn_quant::remote::connect;
    use burn_quant::{Compute, Format, QTensor};

    use super::*;
    use crate::run::{Scratch, outcome};

    /// A process that is killed when it is dropped.
    struct Running(Child);

    impl Drop for Running {
        fn drop(&mut self) {
            self.0.kill().and_then(|()| self.0.wait()).unwrap();
        }
    }

    fn with_token(scratch: &Scratch, line: &str, token: &str) -> Command {
        let mut command = scratch.command(line);
        command.env("BURN_QUANT_TOKEN", token);
        command
    }

    fn serve(scratch: &Scratch) -> (Running, String) {
        let mut child =
            with_token(scratch, "serve", "secret").stdout(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(child.stdout.take().unwrap()).lines().next();
        let (running, line) = (Running(child), line.unwrap().unwrap());
        assert!(line.contains("@127.0.0.1:") && !line.contains("secret"), "{line}");
        (running, line.strip_prefix("url=").unwrap().to_owned())
    }

    #[test]
    fn two_servers_give_the_logits_of_one_process() {
        let scratch = folder(&Model::for_folder(), json!({}));
        let [(_first, one), (second, other)] = [(); 2].map(|()| serve(&scratch));
        let generate = |devices: &str, token| {
            outcome(&mut with_token(&scratch, &format!("{GENERATE} --device {devices}"), token))
                .map(|text| (text, scratch.read("logits")))
        };
        let (expected, both) = (generate("cpu", "").unwrap(), format!("{one},{other}"));
        assert_refused(generate(&both, "guess").map(|(text, _)| text), &[&one, "credential"]);
        assert!(generate(&both, "secret").unwrap() == expected);
        assert_eq!(generate(&one, "secret").unwrap().0, expected.0);

        drop(second);
        assert_refused(generate(&both, "secret").map(|(text, _)| text), &[&other]);
    }

    #[test]
    fn a_client_or_a_server_that_is_killed_leaves_the_others_to_go_on() {
        let scratch = folder(&Model::for_folder(), json!({}));
        let [(_first, one), (second, other)] = [(); 2].map(|()| serve(&scratch));
        let [kept, dying] = [&one, &other].map(|url| connect(url, "secret").unwrap());
        let device = burn_quant::device_across(&[kept.clone(), dying]).unwrap();
        let weight = QTensor::quantize(Tensor::<2>::ones([64, 32], &device), Format::Q8_0).unwrap();
        let multiply = || weight.linear(Tensor::<2>::ones([1, 32], &device), Compute::Int8);
        let expected = multiply().unwrap().into_data();

        // It prints a token only once both servers have worked for it.
        let line = format!("generate abc --model model --format q4_0 --device {one},{other}");
        let mut client =
            Running(with_token(&scratch, &line, "secret").stdout(Stdio::piped()).spawn().unwrap());
        client.0.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        drop(client);
        assert_eq!(multiply().unwrap().into_data(), expected);

        drop(second);
        let message = multiply().unwrap_err().to_string();
        assert!(message.contains(other.split_once('@').unwrap().1), "{message}");
        assert_eq!(Tensor::<1>::ones([3], &kept).sum().into_scalar::<f32>(), 3.0);
    }
}
