// The slider of a stepper. All its pictures are in the element's attribute, so it needs no kernel.
customElements.get("jitnb-stepper") ||
  customElements.define(
    "jitnb-stepper",
    class extends HTMLElement {
      connectedCallback() {
        if (this.shadowRoot) return;
        const { pieces, pictures, first, opened, last } = JSON.parse(this.dataset.steps);
        // A shadow root hides the still picture inside the element, and keeps MathJax off the user's text.
        const root = this.attachShadow({ mode: "open" });
        root.innerHTML = `
          <style>
            :host { display: block; min-width: 0; }
            nav { display: flex; align-items: center; flex-wrap: wrap; gap: 8px; margin-bottom: 6px; }
            input { width: 240px; }
            section { overflow-x: auto; }
          </style>
          <nav>
            <button>Back</button><button>Next</button><input type="range" aria-label="step"><output></output>
          </nav>
          <section></section>`;
        const [back, next, slider, label, view] = root.querySelectorAll("button, input, output, section");
        Object.assign(slider, { min: first, max: first + pictures.length - 1, value: opened });
        const reach = pictures.length <= last ? ". Open it with .at(step) to go beyond the slider's ends." : "";
        const show = () => {
          label.textContent = `step ${slider.value} of ${last}${reach}`;
          view.innerHTML = pictures[slider.value - first].map((index) => pieces[index]).join("");
        };
        back.onclick = () => (slider.stepDown(), show());
        next.onclick = () => (slider.stepUp(), show());
        slider.oninput = show;
        this.dataset.lmSuppressShortcuts = "true"; // or JupyterLab takes the arrow keys
        show();
      }
    },
  );
